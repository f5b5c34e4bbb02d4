"""All that knows a framework: its allocator and streams, its gradients, and its ways of tracing."""
