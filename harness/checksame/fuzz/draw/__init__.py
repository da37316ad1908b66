"""The choices that make up a case: first its specialisation, then a layout for that."""
