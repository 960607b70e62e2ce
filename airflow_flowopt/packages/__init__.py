"""Operators for text, cleansing and the web, made of nothing that another package could not use."""
