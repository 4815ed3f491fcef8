"""Run folders at a URL: a run works in a local copy, which is fetched from the store and mirrored to it."""
