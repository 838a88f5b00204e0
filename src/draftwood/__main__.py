from draftwood.cli import main

main()
