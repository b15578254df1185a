"""`jaxserve distill`: train a DSpark drafter for a model, on replies that the model writes."""
