"""One module for each command. A command imports the code that does its work only when it runs, to keep help quick."""
