"""The HTML pages: their templates, their tables, and the code that fills them."""
