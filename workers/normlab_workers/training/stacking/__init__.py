"""Takes a step of several runs at once, in one network that is as wide as all of theirs together."""
