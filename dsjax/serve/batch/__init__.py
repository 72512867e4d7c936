"""Generation from a JSON Lines file to another, which can be killed and resumed."""
