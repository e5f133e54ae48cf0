"""Local response normalization: `descriptor` checks, `formulas` compute, `plan` chooses, `drivers` loops."""
