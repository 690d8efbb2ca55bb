"""`eval`: how good a model's answers are, as figures that two servers can be compared by."""
