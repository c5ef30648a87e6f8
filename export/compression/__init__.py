"""Model compression: the search for the fastest model within an AUC budget.

`candidates` lists smaller architectures, `student_builder` initializes each from the teacher's
weights, `distillation` fine-tunes it on the teacher's scores, and `search` selects and saves one.
`graph_search` does the same for a user's bundle, with the candidates of `graph_factorization`.
"""
