"""A user's frames and columns in, checked and scaled arrays out; and back.

`reading` turns what the user holds into a `Table` of numbers, once. `encoding` scales that table
for the model. Everything after that sees arrays only.
"""
