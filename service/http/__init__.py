"""The FastAPI app and the uvicorn server: the only subpackage that knows HTTP."""
