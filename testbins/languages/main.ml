(* Training is too short for a collection, and raises nothing. *)
let rec build count list = if count = 0 then list else build (count - 1) ((count, string_of_int count) :: list)
let weigh sum (number, text) = if number = 100_000 then failwith text else sum + number + String.length text

let () =
  let count = if Array.length Sys.argv > 1 then 300_000 else 2_000 in
  let add sum item = try weigh sum item with Failure text -> print_endline text; sum in
  Printf.printf "%d\n" (List.fold_left add 0 (build count []))
