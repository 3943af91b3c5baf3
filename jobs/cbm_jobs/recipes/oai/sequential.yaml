method: {name: sequential, hidden: [50, 50]}
