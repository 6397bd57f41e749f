"""Reading data sets into arrays: tables, images, ratings and running text.

`source.load_data` is the entry point. Nothing here splits the data, or needs torch.
"""
