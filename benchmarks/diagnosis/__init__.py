"""How often the diagnosis is right, how much its patches bring back, and what measuring costs."""
