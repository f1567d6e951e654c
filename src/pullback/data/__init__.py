"""Files, rows and the vectors that the manifolds work on."""
