"""asyncio around the core. Each part imports only those below it, and is handed what it needs.

broker      wiring
api         connections, channels and consumers: all that a protocol may touch
admin       commands and reports
publish     the way in          subscribe   the way out
topology    the queues, exchanges and bindings that exist
streams     queues that keep what has been read
queues      a queue and its worker
persist     the journal, and logs as rows in the store
runtime     the clock, the loop's turn, alarms, and stopping whole
"""
