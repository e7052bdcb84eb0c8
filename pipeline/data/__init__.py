"""Users' files to rows, rows to tokens, tokens to packed passes."""
