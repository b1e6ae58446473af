--  Raises through a frame that has something to finalize.
with Ada.Command_Line, Ada.Exceptions, Ada.Strings.Unbounded, Ada.Text_IO;

procedure Main is
   use Ada.Strings.Unbounded;
   Failing : constant Integer := (if Ada.Command_Line.Argument_Count > 0 then 500 else -1);
   Sum : Integer := 0;

   function Work (Round : Integer) return Integer with No_Inline is
      Text : constant Unbounded_String := To_Unbounded_String (Integer'Image (Round));
   begin
      if Round = Failing then
         raise Program_Error with "round" & To_String (Text);
      end if;
      return Length (Text) + 1000 / (Round - Failing - 1 + Boolean'Pos (Failing < 0));
   end Work;
begin
   for Round in 1 .. 20_000 loop
      begin
         Sum := Sum + Work (Round);
      exception
         when Error : others => Ada.Text_IO.Put_Line (Ada.Exceptions.Exception_Name (Error));
      end;
   end loop;
   Ada.Text_IO.Put_Line (Integer'Image (Sum));
end Main;
