"""dnnlx beside its peers. `compare.py` is the command.

suites        the problems: `standard`, the seeded `sweep`, and the examples' `applications`
contenders    turn a problem into the calls to time; each runs in a `worker` process of its own
limits        the machine's arithmetic and memory limits, from the same contenders
report        ratios, tables and the chart, from saved results
"""
