"""Attention and experts for Hugging Face transformers."""
