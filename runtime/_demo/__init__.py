"""`wakeline demo`, and the throwaway servers that it shares with the tests."""
