// The log's commands that change the archive. docs/format/archive.md explains them. Each has effect only in `term`,
// in which it was decided.
namespace go archivestate

struct ObjectID {
    1: i64 term
    2: i64 index
    3: i32 number
}

struct Step {
    1: i64 term
    // As the store made it. See docs/format/archive.md.
    2: binary plan
}

struct Place {
    // Zero: any term.
    1: i64 term
    // Empty makes the objects local again.
    2: string place
    3: list<ObjectID> objects
}

struct Drop {
    1: i64 term
    2: list<ObjectID> objects
}
