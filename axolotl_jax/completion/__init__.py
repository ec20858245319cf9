"""Shape completion: from an observation to a watertight mesh."""
