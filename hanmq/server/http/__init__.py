"""Plain HTTP: pages, publishing, and letting WebSockets in."""
