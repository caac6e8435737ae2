"""Takes one request from a model to its published result: plan, draft, verify, advise and publish."""
