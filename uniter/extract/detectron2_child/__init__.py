"""The program that runs detectron2, in a child process with an environment of its own.

It runs on Python 3.11 or later, and imports only the standard library, torch, safetensors and
detectron2. The parent also uses `messages` and `tuning`, so those two do without detectron2.
"""
