from draftwood.core.startup import starting

with starting():
    from draftwood.cli import main

if __name__ == "__main__":
    main()
