"""dnnlx beside its peers. `compare.py` is the command.

standard, sweep, applications            the suites of problems
native, pytorch, runtimes, scientific    the peers: each turns a problem into one call for every way it can solve it
contender, worker                        the two ends of the process in which one contender is timed
limits                                   the machine's arithmetic and memory limits, from the same contenders
report, chart                            read the saved results
"""
