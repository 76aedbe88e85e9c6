"""Where rows are kept. `contract` says what every store promises."""
