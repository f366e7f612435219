"""Follow-up: two fusions of one patient on one anatomy."""
