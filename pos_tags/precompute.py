"""The script that makes the tables: python -m pos_tags.precompute --help"""

if __name__ == "__main__":  # it reads users' files, so its code is in eventlens/
    from eventlens.precompute import main

    raise SystemExit(main())
