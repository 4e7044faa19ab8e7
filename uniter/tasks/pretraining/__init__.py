"""Pretraining on captioned images with MLM, MRFR, MRC, MRC-KL, ITM and WRA."""
