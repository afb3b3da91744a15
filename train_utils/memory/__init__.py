"""Making a run fit in memory (VRAM): the estimate, the plan, and changing the plan when it proves wrong."""
