"""Pretrain and finetune UNITER vision-language models."""
