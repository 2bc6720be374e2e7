"""`shardfmt report`: one web page on some datasets, and on the batches that a run gets of them.

The modules here give plain values and never markup. Only the templates write HTML, and they escape
every value, so that users' text stays text.
"""
