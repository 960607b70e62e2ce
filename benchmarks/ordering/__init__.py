"""How near to the optimum, and how quickly, chains of steps are ordered."""
