import sys

from tilefuse.serve import main

main(sys.argv[1:])
