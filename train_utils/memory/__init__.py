"""Making a run fit in memory (VRAM): measuring a step, the plan, and changing the plan when it proves wrong."""
