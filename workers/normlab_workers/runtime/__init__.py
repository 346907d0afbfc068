"""What every job uses: its devices, its memory, its line to the supervisor, and words for its failures."""
