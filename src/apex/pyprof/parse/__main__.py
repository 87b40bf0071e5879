from apex.pyprof.parse.parse import main

if __name__ == "__main__":
    main()
