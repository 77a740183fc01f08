"""The kinds of samples: which rows make up each, and what becomes of their values."""
