"""Model files for users, and the state that a run resumes from."""
