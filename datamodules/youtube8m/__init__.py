"""YouTube-8M, its segments and AudioSet: their shards, their index and their records."""
