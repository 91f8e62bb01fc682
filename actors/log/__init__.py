"""Events, and the folds that derive state, conversations and results from them. No asyncio, threads or actors."""
