"""Pykka actors on an asyncio loop. All thread synchronisation in tellask lives in this package."""
