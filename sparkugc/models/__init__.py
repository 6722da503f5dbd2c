"""Each kind of model: how it is fitted, what is stored of it, and how it scores."""
