"""Loop nests: how tensor expressions are fused and scheduled, whatever the target."""
