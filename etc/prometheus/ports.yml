# These rules are about the gauges that the job pbtwist-ports in scrape.yml asks for.
groups:
  - name: pbtwist-ports
    rules:
      # Each gauge is a mean over five minutes already, so the rule needs no `for`.
      - alert: PortNearlyFull
        expr: port_in_percent > 90 or port_out_percent > 90
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.router }} {{ $labels.port }} is {{ $value | printf "%.0f" }}% full'

      - alert: PortsUnknown
        expr: up{job="pbtwist-ports"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The query about ports fails, so PortNearlyFull can't fire"
