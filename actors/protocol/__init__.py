"""Every decision of the protocol, as plain state machines: no I/O, no clock, no Ray.

A machine takes one event and returns messages to send and work to do. An actor does the work on real servers, and the
simulation does it on models; either hands the result back as the next event.
"""
