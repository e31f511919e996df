"""One call, for any kind of model: match columns, run chunks on threads, guard the result."""
