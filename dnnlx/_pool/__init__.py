"""Max and average pooling: `descriptor` checks, `plan` chooses, `drivers` loops."""
