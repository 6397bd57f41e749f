"""The models: each predicts sum_j (1 + eta_j) * unit_j(w, x) under squared loss."""
