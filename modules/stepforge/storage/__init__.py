"""How weights and state are held in plain tensors."""
